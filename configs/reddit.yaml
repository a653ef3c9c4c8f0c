# Hamilton et al., 2017: 232,965 posts, 115M edges, 602 features, 41 classes.
data:
  name: reddit
