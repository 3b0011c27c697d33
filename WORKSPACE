# The project has no external Bazel dependencies.
