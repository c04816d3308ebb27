# The checks of `make lint`, from the environment that `make setup` builds, so that their versions are those of CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(checkpoint_doctor/|pyproject\.toml$)
        pass_filenames: false
      - id: lint-imports
        name: lint-imports
        entry: .venv/bin/lint-imports
        language: system
        files: ^(checkpoint_doctor/|pyproject\.toml$)
        pass_filenames: false
