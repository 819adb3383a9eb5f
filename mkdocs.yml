site_name: mso_jax
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - Min-max problems: [solving.md, methods.md]
  - All the optima: [search.md, learning.md]
  - Applications: [applications.md, symmetry.md, detection.md]
  - Going further: [scaling.md, extending.md, benchmarks.md]
  - api.md
