"""The spaces "gradients" and "logits", against autograd by hand and against finite differences."""

import copy

import pytest
import timm
import torch
import transformers
from torch import nn

import centroid_affinity as ca
from centroid_affinity.core.devices import seeded
from centroid_affinity.features.extraction import Extraction, Request
from centroid_affinity.features.tokens import TokenChoice

BOTH = ["activations", "gradients", "logits"]


def convnet(n_outputs=3, *end):
    with seeded(0):
        stages = [nn.Conv2d(3, 6, 3), nn.ReLU(inplace=True), nn.Conv2d(6, 8, 3), nn.ReLU(True)]
        return nn.Sequential(
            *stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, n_outputs), *end
        )


def pictures(classes=(0, 1, 2), size=8):
    with seeded(1):
        return torch.randn(12, 3, size, size), [classes[n % len(classes)] for n in range(12)]


def margin(logits, target):
    weights = torch.full_like(logits, -1 / (logits.shape[1] - 1))
    weights[torch.arange(len(logits)), target] = 1
    return (logits * weights).sum(1)


@pytest.mark.parametrize("target", ["predicted", "true", 1, "cat"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_every_component_gets_autograds_gradient_and_the_model_is_untouched(target, is_frozen):
    net, (x, names) = convnet().requires_grad_(not is_frozen), pictures(["ant", "bee", "cat"])
    spaces = [*BOTH, "centroids"]
    found = ca.extract(net, (x, names), ["0", "2:3"], spaces=spaces, tokens="all", target=target)
    assert net.training
    assert all(w.grad is None and w.requires_grad != is_frozen for w in net.parameters())
    logits = net(x).detach()
    chosen = {"predicted": logits.argmax(1), "true": torch.arange(12) % 3, 1: 1, "cat": 2}[target]
    torch.testing.assert_close(found["logits"].tensor(), logits)
    for component, cut in {"0": 1, "2:3": 4}.items():
        a = net[:cut](x).detach().requires_grad_()
        (g,) = torch.autograd.grad(margin(net[cut:](a.clone()), chosen).sum(), a)
        rows, beside = found[component, "gradients"], found[component, "activations"]
        torch.testing.assert_close(rows.tensor(), g.movedim(1, -1).flatten(0, 2))
        torch.testing.assert_close(beside.tensor(), a.detach().movedim(1, -1).flatten(0, 2))
        assert rows.sample.equal(beside.sample) and rows.position.equal(beside.position)
    alone = ca.extract(net, (x, names), "2:3", spaces="centroids", tokens="all")["centroids"]
    torch.testing.assert_close(found["2:3", "centroids"].tensor(), alone.tensor())


@pytest.mark.parametrize(("tokens", "moved"), [("mean", slice(1, None)), ("cls", slice(0, 1))])
def test_a_pooled_row_foretells_the_change_in_the_margin(tokens, moved):
    with seeded(0):
        vit = timm.create_model("test_vit", img_size=32, num_classes=3).double().eval()
        p = torch.randn(64).double()
    x, labels = pictures(size=32)
    spaces = ["gradients", "centroids"]
    g = ca.extract(vit, (x, labels), "blocks.2.mlp", spaces=spaces, tokens=tokens, target=2)

    def push(module, args, output):
        output[:, moved] += 1e-7 * p

    with torch.no_grad():
        before = margin(vit(x.double()), 2)
        with vit.blocks[2].mlp.register_forward_hook(push):
            slope = (margin(vit(x.double()), 2) - before) / 1e-7
    torch.testing.assert_close(g["gradients"].tensor().double() @ p, slope, rtol=1e-3, atol=1e-5)


def test_there_is_one_backward_pass_and_no_graph_before_the_first_component():
    net, seen, passes = convnet(), [], []
    net[0].register_forward_hook(lambda module, args, y: seen.append(y.requires_grad))

    def count(module, args, y):
        if y.requires_grad:
            y.register_hook(passes.append)

    job = Extraction(net, pictures(), Request(["2", "3"], "gradients", TokenChoice()), "cpu")
    net[6].register_forward_hook(count)
    job.run()
    assert len(passes) == 1 and not any(seen)


def test_a_backbone_under_no_grad_is_differentiated_all_the_same():
    class Tuned(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = convnet()[:6], convnet()[6]

        def forward(self, x):
            with torch.no_grad():
                z = self.body(x)
            return self.head(z)

    with torch.inference_mode():
        found = ca.extract(Tuned(), pictures(), "body.2", spaces="gradients")["gradients"]
    plain = ca.extract(convnet(), pictures(), "2", spaces="gradients")["gradients"]
    torch.testing.assert_close(found.tensor(), plain.tensor())


@pytest.mark.parametrize(
    ("n_outputs", "end"), [(2, nn.Softmax(1)), (2, nn.LogSoftmax(1)), (1, nn.Sigmoid())]
)
def test_a_saturated_softmax_or_sigmoid_changes_nothing(n_outputs, end):
    nets = convnet(n_outputs), convnet(n_outputs, end)
    for net in nets:
        net[6].weight.data *= 1e4
    plain, ended = (ca.extract(net, pictures([0, 1]), "2", spaces=BOTH) for net in nets)
    for space in BOTH:
        torch.testing.assert_close(ended[space].tensor(), plain[space].tensor())
    if n_outputs == 1:
        gap = plain["logits"].tensor().diff()
        torch.testing.assert_close(gap, nets[0](pictures()[0]).detach())


def named_vit(names):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(
        image_size=8, patch_size=4, num_hidden_layers=2, id2label=dict(enumerate(names)), **sizes
    )
    with seeded(0):
        return transformers.ViTForImageClassification(config).eval()


def test_classes_find_their_outputs_by_name_number_or_wordnet_id():
    x, vit = pictures()[0], named_vit(["Wolf", "fox", "Husky"])
    cases = [
        (vit, ["husky", "wolf"], vit(x).logits[:, [2, 0]]),
        (convnet(1000), ["n01440764", "n03888257"], convnet(1000)(x)[:, [0, 701]]),
        (convnet(6), [0, 2, 5], convnet(6)(x)[:, [0, 2, 5]]),
    ]
    for net, classes, expected in cases:
        logits = ca.extract(net, pictures(classes), spaces="logits")["logits"]
        torch.testing.assert_close(logits.tensor(), expected.detach())
        assert logits.source["classes"] == [str(name) for name in classes]
    unlabelled = ca.extract(vit, x, spaces=["gradients", "logits"], target="fox")
    assert unlabelled["logits"].source["classes"] == ["Wolf", "fox", "Husky"]


@pytest.mark.parametrize(
    ("make", "classes", "reason"),
    [
        (lambda: convnet(1000), ["husky", "wolf"], "cannot be matched"),
        (lambda: convnet(1000), [0, 1, 2], "cannot be matched"),
        (lambda: named_vit(["yes", "no"]), ["husky", "wolf"], "as the model does"),
        (lambda: named_vit(["yes", "no"]).vit, ["no", "yes"], "backbone"),
        (lambda: convnet()[:3], [0, 1], "each token or pixel"),
    ],
)
def test_what_cannot_be_matched_is_refused_with_its_reason(make, classes, reason):
    with pytest.raises(ca.InputError, match=reason):
        ca.extract(make(), pictures(classes), spaces="gradients")
    job = Extraction(make(), pictures(classes), Request(None, "activations", TokenChoice()), "cpu")
    assert reason in job.why_no_logits()


def test_outputs_in_another_order_than_the_classes_are_noticed(recwarn):
    labels, net = torch.arange(60) % 2, nn.Sequential(nn.Identity(), nn.Linear(2, 2, bias=False))
    x, net[1].weight.data = torch.eye(2)[labels] + torch.arange(60)[:, None], torch.eye(2)
    ca.extract(net, (x, [["cat", "dog"][n] for n in labels]), "0", spaces="gradients")
    assert not [w for w in recwarn if w.category is ca.CentroidAffinityWarning]
    with pytest.warns(ca.CentroidAffinityWarning, match="another order"):
        ca.extract(net, (x, [["dog", "cat"][n] for n in labels]), "0", spaces="gradients")


@pytest.mark.parametrize("target", ["dog", 3, -1, 1.0, True, None, [0]])
def test_a_bad_target_is_refused(target):
    with pytest.raises(ca.InputError, match="target"):
        ca.extract(convnet(), pictures(), "2", spaces="gradients", target=target)


def test_a_head_stands_in_for_the_classifier_on_some_samples():
    whole, data = convnet(), pictures()
    job = Extraction(whole[:6], data, Request("2", "activations", TokenChoice()), "cpu")
    assert job.why_no_logits()
    some = job.derive(spaces=BOTH, head=whole[6], target="true").read([7, 2, 3])
    expected = ca.extract(whole, data, "2", spaces=BOTH, target="true")
    for space in BOTH:
        torch.testing.assert_close(some[space].tensor(), expected[space].tensor()[[2, 3, 7]])
    assert some.samples.index.tolist() == some["logits"].sample.tolist() == [2, 3, 7]
    assert job.run().spaces == ["activations"] and whole[6].weight.requires_grad
    with pytest.raises(ca.InputError, match="head cannot take"):
        job.derive(spaces="logits", head=nn.Linear(5, 3))


def test_target_and_head_identify_the_rows(tmp_path):
    net, data, other = convnet(), pictures(), copy.deepcopy(convnet()[6])
    other.weight.data *= 2
    job = Extraction(net[:6], data, Request("2", "activations", TokenChoice()), "cpu")
    job.run(tmp_path / "cache")
    asked = [(net[6], 0), (net[6], 1), (other, 1), (other, "true")]
    jobs = [job.derive(spaces="gradients", head=head, target=target) for head, target in asked]
    for each in jobs:
        assert (
            each.run(tmp_path / "cache")["gradients"]
            .tensor()
            .equal(each.run()["gradients"].tensor())
        )
    shards = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("shard*")}
    for each in [job, *jobs]:
        each.run(tmp_path / "cache")
    assert shards == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("shard*")}
    ca.extract(net, data, "2", spaces="gradients", target=0, out=tmp_path / "out")
    with pytest.raises(ca.InputError, match="target_class='0', not '1'"):
        ca.extract(net, data, "2", spaces="gradients", target=1, out=tmp_path / "out")
