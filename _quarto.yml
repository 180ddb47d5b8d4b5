project:
  type: website
  output-dir: _site
  render:
    - nbs/index.ipynb
    - nbs/tutorials/*.ipynb
    - nbs/[0-8]_*/*.ipynb
    - docs/*.md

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
      - section: Studies
        contents: nbs/7_studies/*.ipynb
      - section: Output
        contents: nbs/8_output/*.ipynb
      - section: Manual
        contents: docs/*.md

format:
  html:
    theme: cosmo
    toc: true
    html-math-method: mathml # needs no network
