# For a GPU, replace pytorch-cpu with pytorch-gpu.
name: nbsupport
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu>=2.10
  - torchvision>=0.25
  - adversarial-robustness-toolbox>=1.20
  - anywidget>=0.9
  - cryptography>=42
  - dask-core>=2025.1
  - distributed>=2025.1
  - filelock>=3.13
  - ipykernel>=7.3
  - ipython>=8.12
  - ipywidgets>=8.1
  - jinja2>=3.1.2
  - jupyter_client>=8.10
  - jupyter_core>=5.1
  - jupyterlab>=4.2
  - latex2mathml>=3.77
  - markdown-it-py>=3
  - mdit-py-plugins>=0.4
  - nbclient>=0.8
  - nbformat>=5.7
  - numpy>=2.1
  - pandas>=2.2.2
  - papermill>=2.6
  - pillow>=11
  - plotly>=6
  - pyarrow>=17
  - pydantic>=2.9
  - ruamel.yaml>=0.18
  - safetensors>=0.5
  - scikit-learn>=1.6
  - scipy>=1.14
  - timm>=1.0.15
  - threadpoolctl>=3.5
  - tqdm>=4.66
  - traitlets>=5.6
  - typer>=0.18
  # tests and checks
  - hatchling>=1.21
  - hypothesis>=6.100
  - markupsafe>=2.1.2
  - mypy>=1.15
  - playwright-python>=1.49
  - psutil>=5.9.4
  - pytest>=8.2
  - pytest-xdist>=3.8
  - pyyaml>=6.0.1
  - ruff>=0.9
  - scikit-image>=0.25
  # installing this package
  - editables
  - pip
