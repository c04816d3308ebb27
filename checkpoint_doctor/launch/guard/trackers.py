"""Experiment trackers log nothing remote in a trial, by their own documented switches."""

import os
from pathlib import Path

# They name runs that exist only on the real server.
_OF_THE_SERVER = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_REGISTRY_URI")


def without_remote_logging(environment: dict[str, str], folder: str) -> dict[str, str]:
    return {
        **{name: value for name, value in environment.items() if name not in _OF_THE_SERVER},
        "WANDB_MODE": "disabled",
        "MLFLOW_TRACKING_URI": Path(folder, "mlflow").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "COMET_START_ONLINE": "0",
        "COMET_AUTO_LOG_ENV_CLOUD": "0",
        "COMET_OFFLINE_DIRECTORY": os.path.join(folder, "comet"),
        "NEPTUNE_MODE": "offline",
    }
