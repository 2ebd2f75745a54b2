# bidray sweep examples/sweep.yaml --data DATASET --out DIR
algorithm: algorithm.py:WeightedCloning
search: grid
space:
  temperature: [0.05, 0.2]
