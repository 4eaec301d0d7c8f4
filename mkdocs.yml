# `mkdocs build` writes the manual to build/site, and `mkdocs serve` shows it. Both need the docs extra.
site_name: clpool
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site also works from a folder, with no server
exclude_docs: figures/

nav:
  - Overview: index.md
  - Tasks:
      - katago-lc0.md
      - pytorch.md
      - pool.md
      - games.md
      - cpp.md
      - serve.md
      - slow.md
  - Guides:
      - networks.md
      - operators.md
      - devices.md
      - reliability.md
      - deploy.md
      - engines.md
  - Reference:
      - api/pools.md
      - api/networks.md
      - api/games.md
      - api/c.md
      - api/commands.md
      - commands.md
      - settings.md
      - http.md
      - protocol.md
      - performance.md
      - changelog.md
  - For contributors:
      - contributing.md
      - architecture.md
      - extending.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # it would come from another host

hooks: [scripts/site_pages.py]

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - pymdownx.snippets: { check_paths: true }
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            line_length: 100
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_attribute_values: false
            show_overloads: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
