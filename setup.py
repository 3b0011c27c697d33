import pathlib

import setuptools

setuptools.setup(
    name="tf-graph-quantize",
    version="0.3.0",
    description="Any TensorFlow model in, a full-integer .tflite out.",
    long_description=pathlib.Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    packages=setuptools.find_packages(include=["quantize*", "graph_transforms*"]),
    package_data={
        "quantize": ["py.typed"],
        "quantize.inspection": ["templates/*"],
        "quantize.litert": ["templates/*"],
        "graph_transforms": ["py.typed"],
    },
    python_requires=">=3.11,<3.14",
    install_requires=[
        "absl-py",
        "ai-edge-litert>=2.4.1",
        "charset-normalizer",
        "flatbuffers",
        "jinja2",
        "keras>=3.10",
        "matplotlib",
        "numpy<2.6",  # TensorFlow 2.22 fails to import with 2.6.
        "pillow>=10.1",
        "scikit-learn",
        "scipy",
        "tensorflow>=2.16.2",
        "tqdm",
        "wrapt",
    ],
    extras_require={
        "keras2": ["tf_keras"],
        "test": [
            "ethos-u-vela",
            "hypothesis",
            "pandas",
            "pytest",
            "pytest-xdist",
            "pyyaml",
            "tensorboard",
            "tf_keras",
            "tflite-micro>=0.dev0",
        ],
        "lint": ["mypy", "ruff"],
    },
    entry_points={
        "console_scripts": [
            "quantize = quantize.cli:main",
            "transform_graph = graph_transforms.cli:transform_graph",
            "summarize_graph = graph_transforms.cli:summarize_graph",
            "compare_graphs = graph_transforms.cli:compare_graphs",
        ]
    },
    classifiers=["Programming Language :: Python :: 3", "Typing :: Typed"],
)
