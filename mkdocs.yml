site_name: pytbbobs
site_dir: build/site
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions: [tables, fenced_code]
validation: {anchors: warn, unrecognized_links: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
nav:
  - Getting started: index.md
  - Arenas and constraints: arenas.md
  - Placing work on NUMA nodes: placement.md
  - Memory on NUMA nodes: memory.md
  - Threads that stay: dedicated.md
  - Limits on threads: limits.md
  - Observers and pinning: observers.md
  - Binding a graph to an arena: binding.md
  - Task groups and isolation: isolation.md
  - Parallel loops and tasks: algorithms.md
  - The nodes: nodes.md
  - Pipelines: pipelines.md
  - Stages for real jobs: stages.md
  - Running a stage in other processes: processes.md
  - Serving requests: serving.md
  - Other libraries: neighbours.md
  - Native bodies: native.md
  - Finding a bottleneck, or explaining a hang: tracing.md
  - Performance: performance.md
  - Promises and limits: promises.md
  - Coming from C++ oneTBB: onetbb.md
  - Architecture and contributing: architecture.md
  - API reference: reference.md
