"""The advice that more than one diagnosis gives."""

# For a load that a library makes, and the user cannot edit.
RUN_FIX = "Start the command with ckpt-doctor run, which keeps a loaded tensor on disk until it is used."
COUNTERS_FIX = 'Load with map_location="cpu" and let load_state_dict place the state, or use safe_resume().'
DETACHED_FIX = (
    "Something replaced the model's parameters after the optimizer was built, such as assign=True or a model from the "
    "file. Copy into the existing ones with load_state_dict, or build the optimizer last."
)
# It ends the advice that `watch --try-fixes` can try, until that has.
TRY_IT = " --try-fixes measures it."
TIES_FIX = "Tie them again after the load and before the optimizer is built, or load without assign=True."
MOVE_FIRST_FIX = "load_state_dict puts state where its parameter is at that moment. Move the model before the load."
PLAN_FOR_IT = "Plan for this memory: an uninterrupted run needs it too, and no way of loading saves it."
SAVE_FIX = "Save the state dicts themselves, or copy them to the CPU. save_checkpoint() makes no copy on the device."
STATE_TWICE_FIX = (
    "Do not make optimizer state before the load, or call optimizer.state.clear() just before it. safe_resume() "
    "avoids the second set too."
)
NO_STEP_ADVICE = (
    "Check that the command trains with a torch.optim.Optimizer, under Python 3.10 or newer, and not with -I, -E or "
    "-S, or inside a container or on another machine."
)
