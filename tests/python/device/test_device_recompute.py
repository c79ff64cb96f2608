"""A policy that recomputes, on the fake device."""

import ebbtide
from gpu_training import assert_same_as_plain, small_model


def test_recomputing_gives_the_same_bits_within_the_budget(fake):
    policy = ebbtide.Policy(recompute_layers="all")
    assert_same_as_plain(small_model, share=0.5, steps=2, policy=policy)
