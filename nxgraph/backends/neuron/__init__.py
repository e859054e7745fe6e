"""AWS Neuron: neuronx-cc compiles each module to a NEFF, and libnrt runs it."""
