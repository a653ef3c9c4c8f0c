# A generated graph whose labels need its edges: chance is 0.125. Nothing is downloaded.
data:
  name: synthetic
train:
  epochs: 60
