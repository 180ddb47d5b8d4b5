"""The check on a dictionary's rows gives the CPU's answer on a GPU."""

import pytest
import torch

import centroid_affinity as ca
from centroid_affinity.auditing.wrong_rows import check_reconstruction

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
X = torch.randn(600, 8, generator=torch.Generator().manual_seed(1))


def test_a_missing_mean_is_named_and_can_be_given(tmp_path):
    ca.export_dictionary(ca.fit_sae(X, k=4, steps=200, device="cpu"), tmp_path)
    mean = 10 * torch.arange(8.0).cuda()
    for x in (X.cuda() + mean, X + mean.cpu()):
        with pytest.raises(ca.InputError, match="pass mean"):
            check_reconstruction(ca.load(tmp_path).cuda(), x)
        check_reconstruction(ca.load(tmp_path, mean=mean).cuda(), x)
