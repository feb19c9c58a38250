site_name: multiworld
site_dir: build/site
strict: true
use_directory_urls: false # So that the site also opens from the file system.
hooks: [docs/site_hooks.py]
exclude_docs: |
  /site_hooks.py
  __pycache__/

theme:
  name: material
  font: false # The default fonts would be fetched from another site.
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: true
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Start: [install.md, tutorial.md, concepts.md]
  - Use worlds: [torch.md, membership.md, asyncio.md, gpu.md, testing.md]
  - Train: [training.md, data.md, unattended.md, frameworks.md, shards.md, diloco.md]
  - Serve: [serving.md, generation.md, weights.md]
  - Operate: [running.md, deployment.md, etcd.md, monitoring.md, security.md, troubleshooting.md]
  - Migrate: [nccl.md, migration.md, changelog.md]
  - Look up: [api.md, configuration.md, failures.md, performance.md]
  - Develop: [architecture.md, contributing.md, virtual-gpu.md]
