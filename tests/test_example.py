from examples.world_model import train


def test_the_world_model_learns_every_environment(tmp_path, capsys):
    assert max(train(steps=150, transitions=2000, report=tmp_path / "report.html")) < 0.3
    assert "This rests on 30 measured steps" in capsys.readouterr().out
    assert "Acrobot-v1" in (tmp_path / "report.html").read_text()
