site_name: dgd
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - Tutorial: tutorial.md
  - data.md
  - files.md
  - lakes.md
  - values.md
  - models.md
  - robust.md
  - formulas.md
  - per-group.md
  - panels.md
  - judging.md
  - serving.md
  - inference.md
  - solvers.md
  - Moving over: migrating.md
  - running.md
  - jobs.md
  - clusters.md
  - accuracy.md
  - performance.md
  - scaling.md
  - formats.md
  - limits.md
  - api.md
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
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warnings: false}
            extensions: [docs/completed_docstrings.py]
