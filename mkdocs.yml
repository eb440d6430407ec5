site_name: histozoo
strict: true
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
exclude_docs: "*.py"
hooks: [docs/plugin_pages.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.superfences, {toc: {permalink: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core]
          options:
            docstring_style: numpy
            extensions: [docs/keywords.py]
            heading_level: 3
            inherited_members: true
            separate_signature: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
nav:
  - Start here: index.md
  - Tutorials: [count-cells.md, napari.md, score-ihc.md, measure-tissue.md, stained-area.md, cells-in-regions.md, classify-slides.md, compare-methods.md, embedding.md, share-model.md, first-plugin.md]
  - troubleshooting.md
  - Input files: [slides.md, calibration.md, fluorescence.md, annotations.md, data.md, cohorts.md]
  - Training a model:
      - Methods: [Choosing a method: methods.md, timm.md, vgg16-svm.md, sml-pnn.md, cmb-cnn.md, tfts-lstm.md, gd-glcm.md]
      - training.md
      - evaluation.md
      - cells.md
      - cellpose.md
      - slide-labels.md
  - Using a model: [inference.md, models.md, gallery.md, outputs.md, statistics.md, validation.md, qupath.md]
  - Reference: [commands.md, settings.md, python.md, benchmarks.md, model-file.md, plugins.md, architecture.md]
