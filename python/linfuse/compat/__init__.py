"""Other libraries' names and argument orders, over linfuse's kernels."""
