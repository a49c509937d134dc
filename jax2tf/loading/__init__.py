"""Turning a library's model and a checkpoint into the function and the params of an export.

signatures, models           the way in from `export`, and from the command
checkpoints, files, orbax    reading a checkpoint into a tree; `steps` knows training runs
weights                      filling a model's tree from that tree, by name
functions, layouts           the same for a plain function, which has no tree to fill
adapters/, calling           calling each library's models
"""
