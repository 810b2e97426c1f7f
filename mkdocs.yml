site_name: cudnnwrap
strict: true
site_dir: build/site
exclude_docs: hooks.py
# There is no `nav` here: the hooks make it from the table of contents in docs/index.md.
hooks: [docs/hooks.py]

theme:
  name: readthedocs
  highlightjs: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false
            extensions: ["docs/hooks.py:DoctestExamples"]
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            show_attribute_values: false
            show_bases: false
            separate_signature: true
            show_labels: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
