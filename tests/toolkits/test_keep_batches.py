"""``keep_batches`` gives an unguarded run's updates on ESPnet's and SpeechBrain's Conformers."""

import pytest

from tests.splitting.parts import KEEP, said, same_updates, train
from tests.toolkits.encoders import ENCODERS
from tests.toy import lengths, loader

LIMIT = "3MiB"


def data():
    return list(loader(lengths(48, frames=(30, 100), tokens_a_frame=(0.03, 0.1)), 16))


@pytest.mark.parametrize("layer_drop", [0.0, 0.3])
def test_speechbrains_convolutions_hear_the_padding_so_rows_keep_it(tmp_path, layer_drop):
    def make():
        return ENCODERS["speechbrain"](layer_drop=layer_drop, layers=3)

    assert same_updates(tmp_path, make, data(), limit=LIMIT, **KEEP).stats.splits == 3
    assert "untrimmed rows" in said(tmp_path, "split")[-1]


def test_espnets_hear_it_too_and_its_masks_refuse_more_than_the_longest_row_needs(tmp_path):
    run = same_updates(tmp_path, lambda: ENCODERS["espnet"](batch_norm=False), data(), limit=LIMIT, **KEEP)
    assert (run.counts, run.trials[1:]) == ([1] * 3, [0, 0])
    assert "with trimmed rows" in said(tmp_path, "whole")[0]


@pytest.mark.parametrize("layer_drop", [0.0, 0.3])
def test_espnet_is_split_where_there_is_no_padding(tmp_path, layer_drop):
    def make():
        return ENCODERS["espnet"](batch_norm=False, layer_drop=layer_drop, layers=3)

    batches = list(loader([(80, 2 + row % 5) for row in range(48)], 16))
    assert same_updates(tmp_path, make, batches, limit=LIMIT, **KEEP).stats.splits == 3


@pytest.mark.parametrize("toolkit", ENCODERS)
def test_with_batch_norm_they_run_whole(tmp_path, toolkit):
    run = same_updates(tmp_path, lambda: ENCODERS[toolkit](batch_norm=True, dropout=0.1), data(), limit=LIMIT, **KEEP)
    assert (run.counts, run.stats.recomputes + run.stats.offloads >= 3) == ([1] * 3, True)
    assert "BatchNorm (encoder." in said(tmp_path, "whole")[0]


@pytest.mark.parametrize("toolkit", ENCODERS)
def test_an_accepted_error_splits_them_with_dropout_and_batch_norm(tmp_path, toolkit):
    model = ENCODERS[toolkit](batch_norm=True, dropout=0.1)
    run = train(tmp_path, model, data(), limit=LIMIT, on_oom="split", **KEEP)
    assert (run.stats.splits, run.trials[1:], len(said(tmp_path, "approximate"))) == (3, [0, 0], 1)
