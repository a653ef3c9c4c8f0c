# `mkdocs build --strict` writes the manual to site/, and `mkdocs serve` shows it. Neither needs a network.
site_name: gtscale
site_description: Exact full-graph training of graph transformers, on one device or many
use_directory_urls: false  # The built pages then also open straight from the disk.
exclude_docs: |
  /site/*.py
  __pycache__/

nav:
  - Overview: index.md
  - Getting started:
      - Installing: install.md
      - Tutorial: tutorial.md
      - Concepts: concepts.md
  - How to:
      - Load your graph: data.md
      - Use categories, dates and text: columns.md
      - Load a typed graph: typed-data.md
      - Train the built-in model: training.md
      - Train on clusters: clusters.md
      - Train on a typed graph: typed-models.md
      - Predict links: links.md
      - Score a model: metrics.md
      - Train from Python: python.md
      - Use your own PyG model: models.md
      - Global attention: global-attention.md
      - Use any PyG layer: pyg-layers.md
      - Use the layers and operators: operators.md
      - Connect two node sets: bipartite.md
      - Train on many samples: samples.md
      - Compare settings: sweeps.md
      - Write predictions: predict.md
      - Choose what to label: labelling.md
      - Train on several devices: strategies.md
      - Order the nodes: node-order.md
      - Plan a job: planner.md
      - Describe your hardware: hardware.md
      - Run on a cluster: cluster.md
      - Inspect a run: reports.md
      - Log to MLflow or W&B: logging.md
      - Validate a GPU: gpu-validation.md
      - Troubleshoot: troubleshooting.md
  - Reference:
      - Python API: api.md
      - Commands: commands.md
      - Config keys: config.md
      - Limits: limits.md
      - Environment variables: environment.md
      - The run folder: run-folder.md
  - Background:
      - Benchmarks: benchmarks.md
      - GPU benchmarks: gpu-benchmarks.md
      - Plans for large graphs: large-graphs.md
      - The CUDA backend: cuda.md
  - Development:
      - Architecture: architecture.md
      - Extending gtscale: extending.md
      - Contributing: contributing.md

theme:
  name: readthedocs
  highlightjs: false  # It would come from a CDN. Pygments colours the code instead.
  navigation_depth: 2
extra_css: [site/style.css, site/pygments.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight: {css_class: codehilite}
  - pymdownx.superfences
  - toc: {permalink: true}

hooks: [docs/site/hooks.py]
watch: [README.md, CONTRIBUTING.md]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/site/doctests.py]
            docstring_style: google
            docstring_section_style: table
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
