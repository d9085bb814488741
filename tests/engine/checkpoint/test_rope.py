from engine.checkpoint.rope import rope_parameters


def test_a_new_scaling_inherits_nothing_but_theta_from_the_one_it_replaces():
    stored = {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 8192}}
    yarn = {"rope_type": "yarn", "factor": 4.0}
    assert rope_parameters(stored, {"rope_scaling": yarn}) == yarn | {"rope_theta": 5e5}
