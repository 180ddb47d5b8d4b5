project:
  type: website
  output-dir: _site
  render:
    - nbs/index.ipynb
    - nbs/tutorials/*.ipynb
    - nbs/[0-8]_*/*.ipynb
    - nbs/benchmarks/*.ipynb
    - nbs/package/*.ipynb
    - docs/*.md
    - CHANGELOG.md

website:
  title: centroid_affinity
  search: true
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - nbs/index.ipynb
      - section: Tutorials
        contents: nbs/tutorials/*.ipynb
      - section: Core
        contents: nbs/0_core/*.ipynb
      - section: Geometry
        contents: nbs/1_geometry/*.ipynb
      - section: Data
        contents: nbs/2_data/*.ipynb
      - section: Features
        contents: nbs/3_features/*.ipynb
      - section: Dictionaries
        contents: nbs/4_dictionaries/*.ipynb
      - section: Cones
        contents: nbs/5_cones/*.ipynb
      - section: Concepts
        contents: nbs/6_concepts/*.ipynb
      - section: Auditing
        contents: nbs/7_auditing/*.ipynb
      - section: Experiments
        contents: nbs/8_experiments/*.ipynb
      - section: Benchmarks
        contents: nbs/benchmarks/*.ipynb
      - section: The package
        contents: nbs/package/*.ipynb
      - section: Manual
        contents: docs/*.md
      - CHANGELOG.md

format:
  html:
    theme: cosmo
    toc: true
    html-math-method: mathml # needs no network
