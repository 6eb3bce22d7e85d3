"""Set-up trouble, named before it costs an hour. Each check module has `check(options)`."""
