run_id: gland
overwrite: false  # The run is gland_1; with resume=True, the newest of that name.
seed: 7
ndim: 3
out_dir: output
data:
  image_cols: image
  label_cols: label
  size: 16
  train_cases: 24
  valid_cases: 6
  batch_size: 4
transforms:
  prob: 0.3
  rand_flip:
    spatial_axis: 2
  rand_rotate:
    range_z: 0.3
  gaussian_noise:
    std: 0.1
model:
  out_channels: 3  # The background, the gland and the lesion in it.
  channels: [8, 16]
  strides: [2]
  num_res_units: 1
  norm: BATCH
  dropout: 0.05
optimizer:
  AdamW:
    weight_decay: 1e-4
lr_scheduler:
  OneCycleLR:
    max_lr: 3e-2
loss:
  DiceCELoss:
    softmax: true
    to_onehot_y: true
training:
  max_epochs: 12
