from test_support.odd_shapes import check_odd_shapes


def test_every_kernel_agrees_with_the_reference_at_odd_shapes(cpu):
    for seed in range(15):
        check_odd_shapes(cpu, seed)
