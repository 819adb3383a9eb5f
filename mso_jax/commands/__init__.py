"""The subcommands of `mso`. Their docstrings are their help."""
