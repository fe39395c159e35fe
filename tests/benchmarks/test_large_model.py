from benchmarks import large_model


def test_a_tiny_model_trains_with_its_state_on_the_host(capsys):
    result = large_model.main(["--tiny", "--steps", "6"])
    assert (result["same_weights"], result["steps"], result["ooms"]) == (True, 6, 0)
    assert "state stays on the host" in capsys.readouterr().out
