inputs: [image]
steps:
  - model: prepare
  - model: resnet
    inputs: {pixel_values: pixels}
  - model: name
outputs: [result]
