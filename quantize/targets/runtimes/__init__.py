"""One module for each target. Adding a module here adds the target."""
