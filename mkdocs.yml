site_name: jaxgd
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            merge_init_into_class: true
            show_if_no_docstring: false
            filters:  # private names, and the protocol that sets and penalties share with the solvers
              - "!^_[^_]"
              - "!^(apply_prox|as_linear_row|compute_(excess_distance|linear_lower_bound|offset_norm|value))$"
              - "!^(convert_closures|get_max_scaling_ratio|get_operands|is_bounded|map_parameters|map_parts)$"
              - "!^(projection_needs_verification|split_by_child|supports_diagonal_metric|validate_empty_point)$"
            docstring_options: { warn_missing_types: false }
exclude_docs: draw.py
markdown_extensions: [tables]
nav:
  - index.md
  - tutorial.md
  - jobs.md
  - methods.md
  - sets.md
  - constraints.md
  - quadratic_programs.md
  - gap.md
  - paths.md
  - least_squares.md
  - optax.md
  - stochastic.md
  - derivatives.md
  - devices.md
  - monitoring.md
  - state.md
  - migrating.md
  - architecture.md
  - benchmarks.md
  - api.md
