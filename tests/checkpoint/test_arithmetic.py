import torch

from workbench.checkpoint.arithmetic import own_kernels


def test_the_reference_runs_without_tf32_and_leaves_the_users_setting_as_it_was(request):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", before))
    with own_kernels:
        with own_kernels:
            pass
        assert matmul.fp32_precision == "ieee"
    assert matmul.fp32_precision == "tf32"
