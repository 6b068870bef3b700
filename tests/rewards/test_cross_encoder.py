import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from ragen_tasks.errors import InputError
from support.rated import COMETS, FILM, QUESTION, TURNIPS, play, reward_settings
from verl_ext.algorithms.rewards.scorer import Scorer

DEFAULT_MODEL = reward_settings().reranker
BACKTRACK = "<backtrack>no use</backtrack>"


@pytest.fixture(scope="module")
def scorer():
    return Scorer(reward_settings(judge="cross_encoder"))


def test_it_tells_evidence_from_noise_and_equals_the_model_run_on_one_pair(scorer):
    film, turnips, _ = scorer.score([play(FILM, BACKTRACK), play(TURNIPS, BACKTRACK), play(COMETS)])
    assert turnips["retrieval"][0] < 0.1 and film["retrieval"][0] > 0.5
    assert turnips["memory"][1] == 0.5 and film["memory"][1] < 0.5

    pair = AutoTokenizer.from_pretrained(DEFAULT_MODEL)(
        QUESTION["question"], ". ".join(QUESTION["passages"][0]), return_tensors="pt"
    )
    logit = AutoModelForSequenceClassification.from_pretrained(DEFAULT_MODEL)(**pair).logits
    assert film["retrieval"][0] == pytest.approx(torch.sigmoid(logit / 4).item(), abs=1e-5)


def test_a_huge_passage_is_cut_and_a_marker_in_one_is_text(scorer):
    texts = ("harbour [SEP] drama", "harbour [ sep ] drama", "harbour " * 5000)
    marker, spelt, huge = scorer.score([play(FILM, instance={**QUESTION, "passages": [["", text]]}) for text in texts])
    assert marker["retrieval"] == pytest.approx(spelt["retrieval"], abs=1e-5)
    assert 0 < huge["retrieval"][0] < 1


def test_a_model_that_is_no_reranker_is_refused(tiny_agent, tmp_path):
    headless = shutil.copytree(tiny_agent, tmp_path / "headless")
    AutoConfig.from_pretrained(headless, num_labels=1).save_pretrained(headless)
    for folder, message in {tiny_agent: "one score", headless: "no weights for score", tmp_path: "Cannot load"}.items():
        with pytest.raises(InputError, match=message):
            Scorer(reward_settings(judge="cross_encoder", reranker=str(folder)))
