from bitsweep.sweep.config.resolve import resolve_sweep


def test_an_edit_in_a_subfolder_of_a_model_exports_it_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (pooling := tmp_path / "embedder/1_Pooling/config.json").parent.mkdir(parents=True)
    settings = []
    for text in ('{"pooling_mode": "mean"}', '{"pooling_mode": "cls"}'):
        pooling.write_text(text)
        sweep = resolve_sweep(["models=[hf:embedder]"])
        settings.append(sweep.model(sweep.axes.models[0]).export_settings())
    assert settings[0] != settings[1]
