import pytest
import torch

from workbench.checkpoint.arithmetic import own_kernels


@pytest.mark.parametrize(("backend", "narrow"), [("cuda", "tf32"), ("mkldnn", "bf16")])
def test_the_reference_multiplies_in_full_and_leaves_the_users_setting(request, backend, narrow):
    matmul = getattr(torch.backends, backend).matmul
    before, matmul.fp32_precision = matmul.fp32_precision, narrow
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", before))
    with own_kernels:
        with own_kernels:
            pass
        assert matmul.fp32_precision == "ieee"
    assert matmul.fp32_precision == narrow
