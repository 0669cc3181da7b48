from llmserve.repository.profile import Profile
from llmserve.repository.profiles import Profiles

PACKAGED = {"tokenizer_dir": "own/tokenizer", "llmserve_profile": '{"context_length": 2048}'}


def test_flags_fill_gaps_but_replace_no_tokenizer_and_raise_no_limit():
    profiles = Profiles(Profile(tokenizer="flag", context_length=4096))
    own, other = profiles.of("m", "1", PACKAGED), profiles.of("other")
    assert (own.tokenizer, own.context_length) == ("own/tokenizer", 2048)
    assert (other.tokenizer, other.context_length) == ("flag", 4096)


def test_the_config_file_has_the_last_word_and_reaches_a_pipeline_through_its_core():
    profiles = Profiles(by_model={"core": Profile(tokenizer="stated", aliases="a")})
    assert profiles.of("core@2", "2", PACKAGED).names == ["core"]
    ensemble = profiles.of("ensemble", "1", {}, [("core", PACKAGED)])
    assert (ensemble.tokenizer, ensemble.context_length, ensemble.aliases) == ("stated", 2048, [])
