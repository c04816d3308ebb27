"""Cures a script's own loads from outside: the tensors wait on disk until they are used.

`cure.enable_safe_resume` is the way in. Nothing here needs a library besides torch, because `ckpt-doctor run` puts
it into whichever Python the command starts.
"""
