# What builds the wheel's second extension module, which Python 3.11 loads.
channels: [conda-forge]
dependencies: [python=3.11, nanobind=2, pip, {pip: [meson-python]}]
