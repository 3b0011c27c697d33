# TensorFlow and the other dependencies come from the Python environment; see setup.py.

package(default_visibility = ["//visibility:public"])

licenses(["notice"])

py_library(
    name = "graph_transforms_lib",
    srcs = glob(["graph_transforms/**/*.py"]),
    data = ["graph_transforms/py.typed"],
    imports = ["."],
)

py_library(
    name = "quantize_lib",
    srcs = glob(["quantize/**/*.py"]),
    data = ["quantize/py.typed"] + glob(["quantize/*/templates/*"]),
    imports = ["."],
    deps = [":graph_transforms_lib"],
)

py_binary(
    name = "quantize_main",
    srcs = ["quantize/__main__.py"],
    main = "quantize/__main__.py",
    deps = [":quantize_lib"],
)

# Each graph command is a function of graph_transforms.cli.
[
    genrule(
        name = command + "_launcher",
        outs = [command + "_main.py"],
        cmd = "echo 'from graph_transforms import cli; raise SystemExit(cli.%s())' > $@" % command,
    )
    for command in ["transform_graph", "summarize_graph", "compare_graphs"]
]

[
    py_binary(
        name = command,
        srcs = [command + "_main.py"],
        main = command + "_main.py",
        deps = [":graph_transforms_lib"],
    )
    for command in ["transform_graph", "summarize_graph", "compare_graphs"]
]

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob(["tests/**/*.py"], exclude = ["tests/**/*_test.py"]),
    data = ["README.md", "pyproject.toml"] + glob(
        ["docs/*.md", "examples/*.py", "tests/**"],
        exclude = ["**/__pycache__/**"],
    ),
    deps = [":quantize_lib"],
)

[
    py_test(
        name = path[len("tests/"):-len(".py")].replace("/", "_"),
        size = "large",
        srcs = ["tests/__main__.py"],
        args = [path],
        main = "tests/__main__.py",
        deps = [":test_support"],
    )
    for path in glob(["tests/**/*_test.py"])
]
