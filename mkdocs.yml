site_name: dgd
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Home: index.md
  - Manual:
      - Get started: tutorial.md
      - clicks.md
      - insurance.md
      - Estimate a panel: panels.md
      - embeddings.md
      - Fit a model for each group: per-group.md
      - nightly.md
      - Move from scikit-learn or dask-ml: migrating.md
  - Reference:
      - data.md
      - files.md
      - lakes.md
      - values.md
      - models.md
      - robust.md
      - formulas.md
      - inference.md
      - judging.md
      - serving.md
      - solvers.md
      - running.md
      - jobs.md
      - clusters.md
      - formats.md
      - limits.md
      - api.md
  - Background:
      - accuracy.md
      - performance.md
      - scaling.md
      - architecture.md
exclude_docs: |
  *.py
  __pycache__/
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            merge_init_into_class: true
            members_order: source
            filters: ["!^_", "!^specification$"]
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warnings: false}
            extensions: [docs/completed_docstrings.py]
