seed: 0
model:
  channels: [32, 64]
  hidden: 256
  dropout: 0.2
  frozen: false
optimizer:
  lr: 2e-3
  weight_decay: 1e-2
training:
  epochs: 6
  batch_size: 32
keep:
  last: 3
  best: val_loss:min
  optimizer_last: 1
