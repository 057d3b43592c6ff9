# The whole study on the shipped Fashion-MNIST sample, in minutes and with no download.
# Every setting has its default here. docs/settings.md lists them.
settings:
  name: quick
