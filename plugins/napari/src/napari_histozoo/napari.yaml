name: napari-histozoo
display_name: histozoo
categories: [Annotation, IO, Measurement, Segmentation]
contributions:
  commands:
    - {id: napari-histozoo.read_slide, title: Open a slide, python_name: "napari_histozoo.readers:get_slide_reader"}
    - {id: napari-histozoo.read_result, title: Open a result, python_name: "napari_histozoo.readers:get_result_reader"}
    - {id: napari-histozoo.read_marks, title: Open annotations, python_name: "napari_histozoo.readers:get_annotation_reader"}
    - {id: napari-histozoo.read_study, title: Open a study, python_name: "napari_histozoo.readers:get_study_reader"}
    - {id: napari-histozoo.open_file, title: Open with histozoo..., python_name: "napari_histozoo.readers:choose_file"}
    - {id: napari-histozoo.write_geojson, title: Save as GeoJSON, python_name: "napari_histozoo.writers:write_geojson"}
    - {id: napari-histozoo.tissue, title: Colon IHC, python_name: "napari_histozoo.readers:load_tissue_sample"}
    - {id: napari-histozoo.neurons, title: Simulated neurons, python_name: "napari_histozoo.readers:load_neuron_sample"}
    - {id: napari-histozoo.study, title: Study, python_name: "napari_histozoo.study.panel:StudyPanel"}
    - {id: napari-histozoo.count, title: Count frames, python_name: "napari_histozoo.study.frame_counting:FrameCountingPanel"}
    - {id: napari-histozoo.run, title: Run a model, python_name: "napari_histozoo.run_panel:RunPanel"}
  menus:
    napari/file/io_utilities: [{command: napari-histozoo.open_file}]
  # napari asks for a reader whenever two patterns match a name, so plain TIFF, PNG, BMP, CSV and NPY are not claimed.
  readers:
    - command: napari-histozoo.read_slide
      accepts_directories: true
      filename_patterns:
        ["*.svs", "*.ndpi", "*.ome.tif", "*.ome.tiff", "*.btf", "*.tf8", "*.qptiff", "*.scn", "*.bif", "*.mrxs",
         "*.dcm", "*.ndpis", "*.czi", "*.nd2", "*.lif", "*.vsi", "*.vms", "*.vmu", "*.zarr"]
    - command: napari-histozoo.read_result
      accepts_directories: true
      filename_patterns: ["*summary.json"]
    - command: napari-histozoo.read_marks
      filename_patterns:
        ["*.geojson", "*.geojson.gz", "*.json", "*.json.gz", "*.roi", "*.zip", "*.xml", "*.annotations", "*.ndpa",
         "*.tsv", "*.qpdata"]
    - command: napari-histozoo.read_study
      accepts_directories: true
      filename_patterns: []
  writers:
    - command: napari-histozoo.write_geojson
      display_name: QuPath GeoJSON
      layer_types: ["shapes*", "points*"]
      filename_extensions: [".geojson"]
  sample_data:
    - {key: tissue, display_name: Colon IHC, command: napari-histozoo.tissue}
    - {key: neurons, display_name: Simulated neurons, command: napari-histozoo.neurons}
  widgets:
    - {command: napari-histozoo.study, display_name: Study}
    - {command: napari-histozoo.run, display_name: Run a model}
    - {command: napari-histozoo.count, display_name: Count frames}
