import nxgraph as nx
from nxgraph import nn


def test_what_jax_keeps_in_nn_is_there_too():
    assert (nn.softplus, nn.logsumexp, nn.one_hot) == (nx.softplus, nx.logsumexp, nx.one_hot)
