"""What an always-on daemon goes through: long conversations, switches, restarts, kills and crowds.

Needs only the binary and pytest. `--long` runs each test at full length, and `-s` shows progress and figures, in lines
that begin with `==`. docs/prompt-cache.md lists the variables that choose other models and a GPU.
"""
