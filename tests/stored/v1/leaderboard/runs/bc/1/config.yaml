updates: 10
batch_size: 8
learning_rate: 0.003
schedule: cosine
warmup: 0.05
weight_decay: 1.0
max_grad_norm: null
validations: 1
score_exponent: 2.0
conversions: expected
train_days: null
validation_days: null
hidden:
- 8
outlier: 1.0
