site_name: hmmkit
theme:
  name: readthedocs
exclude_docs: |
  /draw_pictures.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., backends, conformance]
          options:
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            show_bases: false
            show_source: false
nav:
  - index.md
  - Using models:
      - analysis.md
      - data.md
      - inference.md
      - distributions.md
      - fitting.md
      - gradient-fitting.md
      - saving.md
      - streaming.md
      - large-data.md
  - Kinds of model:
      - controls.md
      - time-dependency.md
      - autoregression.md
      - semi-markov.md
      - types.md
      - stick-breaking.md
      - hdp.md
      - extending.md
  - From Julia:
      - porting.md
      - tutorial.md
  - Backends and speed:
      - backends.md
      - gpu.md
      - training.md
      - conformance.md
      - performance.md
      - architecture.md
  - reference.md
