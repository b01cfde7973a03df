"""Metrics and neighbor overlap, against brute-force references."""

import math

import pytest
import torch
import torch.nn.functional as F

from loopclip.evals import metrics, neighbor_overlap
from loopclip.evals.neighbor_overlap import NeighborOverlap


def sample_unit_vectors(*shape):
    return F.normalize(torch.randn(*shape), dim=-1)


@pytest.mark.parametrize("seed", range(5))
def test_retrieval_and_zero_shot_match_sorting(seed, monkeypatch):
    monkeypatch.setattr(metrics, "SIMILARITY_CHUNK_SIZE", 200)
    torch.manual_seed(seed)
    images = sample_unit_vectors(20, 4)
    caption_to_image = torch.cat([torch.arange(20), torch.randint(20, (30,))])
    texts = F.normalize(images[caption_to_image] + sample_unit_vectors(50, 4), dim=1)
    caption_hashes = torch.randint(45, (50,))
    is_match = torch.stack([torch.isin(caption_hashes, caption_hashes[caption_to_image == i]) for i in range(20)])
    similarities = images @ texts.T

    actual = metrics.compute_retrieval_recall(images, texts, caption_to_image, torch.arange(20), caption_hashes)
    for k in (1, 5, 10):
        assert actual[f"i2t_r{k}"] == is_match.gather(1, similarities.topk(k).indices).any(1).double().mean()
        assert actual[f"t2i_r{k}"] == is_match.T.gather(1, similarities.T.topk(k).indices).any(1).double().mean()
    hits = (similarities.T.topk(5).indices == caption_to_image[:, None]).double()
    expected = {"zero_shot": hits[:, 0].mean(), "zero_shot_top5": hits.sum(1).mean()}
    assert metrics.compute_zero_shot_accuracy(texts, images, caption_to_image) == expected


def test_zero_shot_prefers_first_of_duplicate_classes():
    classes = torch.eye(2)[[0, 1, 1]]
    assert metrics.compute_zero_shot_accuracy(classes, classes, torch.arange(3))["zero_shot"] == pytest.approx(2 / 3)


def test_collapsed_embeddings_have_zero_recall_and_no_effective_rank():
    embeddings = torch.ones(20, 1)
    ids = torch.arange(20)
    assert set(metrics.compute_retrieval_recall(embeddings, embeddings, ids, ids, ids).values()) == {0}
    assert metrics.compute_effective_rank(embeddings) is None


def test_knn_excludes_query_and_its_duplicates():
    images = F.normalize(torch.tensor([[1, 0.0], [1, 0], [1, 0.1], [0, 1], [0.1, 1]]), dim=1)
    assert metrics.compute_knn_accuracy(images, torch.tensor([0, 0, 1, 1, 1]), torch.tensor([7, 7, 8, 9, 10])) == 2 / 5


def test_effective_rank_matches_closed_form():
    points = torch.tensor([[3.0, 0], [-3, 0], [0, 1], [0, -1]]) + 5
    expected = math.exp(-0.75 * math.log(0.75) - 0.25 * math.log(0.25))
    assert metrics.compute_effective_rank(points) == pytest.approx(expected)


def test_centered_agreement_removes_shared_mean():
    torch.manual_seed(0)
    teacher = F.normalize(sample_unit_vectors(500, 64) + sample_unit_vectors(1, 64), dim=1)
    constant = metrics.make_constant_baseline(teacher)
    assert metrics.compute_cosine_agreement(constant, teacher).mean() > 0.7
    assert abs(metrics.compute_cosine_agreement(constant, teacher, teacher.mean(0)).mean()) < 0.02


def test_fit_rotation_inverts_rotation_that_cka_ignores():
    torch.manual_seed(0)
    teacher = sample_unit_vectors(100, 8)
    rotation = torch.linalg.qr(torch.randn(8, 8)).Q
    torch.testing.assert_close(metrics.fit_rotation(teacher @ rotation, teacher), rotation.T)
    assert metrics.compute_linear_cka(3 * teacher @ rotation, teacher) == pytest.approx(1)


def test_fit_rotation_is_identity_outside_span_of_pairs():
    torch.manual_seed(0)
    embeddings = sample_unit_vectors(5, 32)
    torch.testing.assert_close(metrics.fit_rotation(embeddings, embeddings), torch.eye(32), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("item_count", "neighbor_count"), [(9, 1), (40, 4), (100, 10), (300, 10)])
def test_overlap_matches_intersection_of_sorted_lists(item_count, neighbor_count, monkeypatch):
    monkeypatch.setattr(neighbor_overlap, "SIMILARITY_CHUNK_SIZE", 500)
    torch.manual_seed(item_count)
    teacher = sample_unit_vectors(item_count, 6)
    student = F.normalize(teacher + sample_unit_vectors(item_count, 6) / 2, dim=1)
    ids = torch.arange(item_count)

    def find_neighbors(queries, query_index):
        candidates = set(range(item_count)) - {query_index}
        return set(sorted(candidates, key=lambda item: -float(queries[query_index] @ teacher[item]))[:neighbor_count])

    expected = [len(find_neighbors(student, i) & find_neighbors(teacher, i)) / neighbor_count for i in range(9)]
    overlap = NeighborOverlap(teacher, teacher, (ids, ids))
    assert overlap.compute_overlap(student)[:9].tolist() == pytest.approx(expected)
    assert overlap.compute_overlap(student[3:6], query_indices=ids[3:6]).tolist() == pytest.approx(expected[3:6])


@pytest.mark.parametrize("item_count", [10, 100, 1003])
def test_overlap_of_constant_gallery_equals_chance(item_count):
    torch.manual_seed(0)
    texts = sample_unit_vectors(20, 64)
    images = sample_unit_vectors(item_count, 64)
    actual = NeighborOverlap(texts, images).compute_overlap(texts, metrics.make_constant_baseline(images))
    assert actual.tolist() == pytest.approx([min(0.1, 10 / item_count)] * 20)


def test_overlap_credits_duplicate_items_and_excludes_query_id():
    torch.manual_seed(0)
    images = sample_unit_vectors(40, 8).repeat(3, 1)
    ids = torch.arange(40).repeat(3)
    overlap = NeighborOverlap(images, images, (ids, ids))
    assert overlap.compute_overlap(images).tolist() == pytest.approx([1] * 120)
    assert not (ids[overlap.candidate_indices] == ids[:, None]).any()
