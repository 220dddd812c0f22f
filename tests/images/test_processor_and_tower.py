"""Images in prompts: the ids are the processor's, and the tree computes what plain passes do."""

from argparse import Namespace

import pytest
import torch
from parts import ENGINES, model_config
from scripted import Observes, play
from stock_processors import stock_processor
from templates_at_hand import IMAGE_ONLY, full_render, load
from transformers import AutoModelForImageTextToText
from vision_models import FAMILIES, noise, plain_image_logprobs, showing

from chat_template import ChatTemplate
from envs import Step, ToolEnv
from envs.base import image_sources
from episode import Episode, Request
from verbatim.sampling.engine import EngineConfig
from verbatim.training.policy import Critic, Policy
from verbatim.training.token_batch import TokenBatch
from verbatim.user_error import UserError
from verbatim.vision import load_processor

A, B, WIDE = noise(1), noise(2), noise(3, (80, 32))
each_family = pytest.mark.parametrize("family", FAMILIES)


def template_of(folder, **flags):
    defaults = dict(chat_template=None, chat_template_kwargs={}, tool_format="auto", processor_kwargs={})
    return ChatTemplate.from_flags(Namespace(**defaults | flags, raw_prompts=False), folder)


def stock_ids(folder, messages):
    processor = stock_processor(folder)
    parts = [
        message if isinstance(message["content"], list) else showing(message["content"], role=message["role"])
        for message in messages
    ]
    text = processor.apply_chat_template(parts, add_generation_prompt=True, tokenize=False)
    images = [source.pixels() for source in image_sources(messages)]
    return processor(text=[text], images=[images], add_special_tokens=False)["input_ids"][0]


@pytest.mark.slow
@each_family
@pytest.mark.parametrize("retokenize", [False, True])
def test_each_prompt_has_the_processors_ids_and_no_image_is_expanded_twice(family, retokenize, vision_model):
    template = template_of(vision_model(family))
    env = Observes([showing("And", B, WIDE)], "Sure?", opening=[showing(A, "What is it?")])
    episode = play(env, [template.probe.opening + "ok"], template, retokenize=retokenize)
    assert [len(turn.images) for turn in episode.turns] == [1, 3, 3]
    for number, turn in enumerate(episode.turns):
        assert turn.prompt_ids == list(stock_ids(vision_model(family), episode.messages[: 2 * number + 1]))
    assert Episode.from_json(episode.to_json()).turns[1].images == episode.turns[1].images


class Replaces(Observes):
    def step(self, reply):
        step = super().step(reply)
        return step if step.done else Step(context=step.observation)


def episodes_with_images(template):
    """Two images of one size under the same text, a group that shares one, several in a turn, and none at all."""
    envs = [Observes([showing(WIDE, "And?")], opening=[showing(image, "What?")]) for image in (A, B, A)]
    envs.append(Replaces([showing("Now", B, "or", WIDE)], opening=[showing(A, "What?")]))
    envs.append(Observes([showing(A)], opening="What?"))
    envs.append(Observes("More", opening="What?"))
    episodes = [play(env, [f"reply {index}", "so"], template) for index, env in enumerate(envs)]
    assert episodes[0].turns[0].prompt_ids == episodes[1].turns[0].prompt_ids
    return episodes


@pytest.mark.slow
@each_family
def test_logprobs_and_gradients_on_the_tree_and_on_rows_equal_plain_passes(family, vision_model, ranks):
    folder = vision_model(family)
    episodes = episodes_with_images(template_of(folder))
    plain = AutoModelForImageTextToText.from_pretrained(folder)
    expected = []
    for turn in [turn for episode in episodes for turn in episode.turns]:
        images = [span.picture.pixels() for span in turn.images or ()]
        expected.append(plain_image_logprobs(plain, stock_processor(folder), turn, images))
    assert (expected[0][0] - expected[2][0]).abs() > 1e-3  # The model tells the two images apart.
    expected = torch.cat(expected)
    weights = torch.linspace(-1, 1, len(expected)) / len(expected)
    (expected * weights).sum().backward()

    batch = TokenBatch(episodes)
    for budget, as_tree in ((4096, True), (1, True), (4096, False)):
        policy = Policy(model_config(folder, torch.float32, budget, activation_checkpointing=budget == 1), ranks)
        if not as_tree:
            policy.tree_obstacle = "this test"
        scores = policy.score(batch.turns(batch.everything), batch.size, lambda out, _, i: (out * weights[i]).sum())
        assert (policy.tree_obstacle is None, scores.faults) == (as_tree, [])
        torch.testing.assert_close(scores.outputs, expected.detach(), atol=1e-4, rtol=0)
        for name, weight in policy.trained.items():
            own = plain.get_parameter(name.removeprefix("model.")).grad
            assert (weight.grad.full_tensor() - own).norm() <= 1e-4 * own.norm() + 1e-7, name


@pytest.mark.slow
@each_family
def test_a_sampled_image_token_is_text_and_claims_no_image(family, vision_model, ranks):
    folder = vision_model(family)
    template = template_of(folder)
    processor = load_processor(folder, {})
    spelled = f"{processor.feature_token} {processor.placeholder}"
    policy = Policy(model_config(folder, torch.float32), ranks)
    engine = ENGINES["transformers"](EngineConfig(folder, torch.float32, 1024, [], []), ranks)
    for retokenize in (True, False):
        env = Observes([showing(spelled, B)], opening=[showing(A, spelled)])
        first, second = play(env, [spelled], template, retokenize=retokenize).turns
        in_spans = sum(second.prompt_ids[start:end].count(processor.feature_id) for _, start, end in second.images)
        assert second.prompt_ids.count(processor.feature_id) - in_spans == (
            0 if retokenize else spelled.count(processor.feature_token)
        )

    turns = engine.step(
        {n: Request(turn.prompt_ids, 3, n, images=turn.images) for n, turn in enumerate([first, second])}
    )
    while len(turns) < 2:
        turns |= engine.step({})
    batch = TokenBatch([Episode(0, turns=[first, second, *turns.values()])])
    scores = policy.score(batch.turns(batch.everything), batch.size)
    assert scores.faults == []
    torch.testing.assert_close(scores.outputs[-6:], batch.sampler_logprobs[-6:], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_each_image_is_encoded_once_and_the_check_finds_another_in_its_place(vision_model, ranks, monkeypatch):
    monkeypatch.setattr("verbatim.vision._encoded", {})
    folder = vision_model("idefics3")
    episodes = episodes_with_images(template_of(folder))
    policy = Policy(model_config(folder, torch.float32, 1), ranks)
    policy.prepare_for_images()
    passes = []
    policy.model.model.vision_model.register_forward_hook(lambda *_: passes.append(1))
    batch = TokenBatch(episodes)
    for _ in range(2):
        policy.score(batch.turns(batch.everything), batch.size)
    assert len(passes) == 3

    episodes[0].turns[0].images = episodes[1].turns[0].images
    (fault,) = policy.find_faults(batch.turns(batch.everything))
    assert (fault.first_token, fault.problem) == (0, "its images are not those that the engine ran")


@pytest.mark.slow
def test_a_new_critic_also_finds_that_image_tokens_attend_both_ways(vision_model, ranks):
    critic = Critic(model_config(vision_model("gemma3"), torch.bfloat16), ranks)
    critic.prepare_for_images()
    assert critic._images._is_two_way and critic.tree_obstacle is None


@pytest.mark.slow
def test_a_model_whose_images_the_tree_gets_wrong_trains_on_rows(vision_model, ranks, monkeypatch, capsys):
    monkeypatch.setattr("verbatim.training.images._two_way_keys", lambda *_: ())
    policy = Policy(model_config(vision_model("gemma3"), torch.float32), ranks)
    policy.prepare_for_images()
    assert "attending to images" in policy.tree_obstacle and "one path a row" in capsys.readouterr().out


class Camera(ToolEnv):
    def __init__(self):
        self.tools = [self.snap]

    def snap(self) -> list:
        """Take a picture."""
        return ["Here.", A]

    def reset(self, task):
        return "Look."

    def score(self, reply):
        return 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_tool_may_return_an_image_and_the_exported_template_shows_it_alike(family, vision_model):
    template = template_of(vision_model(family))
    replies = ['<tool_call>\n{"name": "snap", "arguments": {}}\n</tool_call>', "A cat."]
    episode = play(Camera(), replies, template, retokenize=True)
    assert (episode.reward, len(episode.turns[1].images)) == (1, 1)
    served = full_render(template, episode.messages[:3], episode.tools, chat_template=template.served())
    assert served == template.render(episode.messages[:3], episode.tools)


@pytest.mark.parametrize("name", IMAGE_ONLY)
def test_templates_that_take_only_parts_work(name):
    template = load(name)
    episode = play(Observes("Again"), template=template, retokenize=True)
    as_parts = [showing(message["content"], role=message["role"]) for message in episode.messages[:3]]
    expected = full_render(template, as_parts)
    assert "Again" in expected and template.codec.decode(episode.turns[1].prompt_ids) == expected
    assert template.probe.shows_images("user")
    assert full_render(template, episode.messages[:3], chat_template=template.served()) == expected


@pytest.mark.slow
def test_an_agent_sends_images_as_data_urls_and_in_no_other_way(vision_model, tmp_path):
    import openai
    from agent_calls import Answering, chat, run
    from picture_files import data_url

    A.save(tmp_path / "a.png")

    def agent(client):
        for url in (str(tmp_path / "a.png"), f"file://{tmp_path}/a.png", "http://127.0.0.1:9/a.png", "data:;base64,AA"):
            with pytest.raises(openai.BadRequestError):
                chat(client, [{"type": "image_url", "image_url": {"url": url}}])
        chat(client, [{"type": "image_url", "image_url": {"url": data_url(A)}}])
        content = [{"type": "input_image", "image_url": data_url(B)}]
        client.responses.create(model="any", input=[{"role": "user", "content": content}])
        return 1

    engine = Answering(template=template_of(vision_model("idefics3")))
    first, second = run(agent, engine).turns
    assert first.prompt_ids == second.prompt_ids and engine.requests[0].seed != engine.requests[1].seed
    assert [turn.images[0].picture.pixels().tobytes() for turn in (first, second)] == [A.tobytes(), B.tobytes()]


@pytest.mark.slow
def test_what_cannot_show_an_image_says_so(vision_model, tiny_model):
    def error(template, **config):
        return play(Observes([showing(A)]), template=template, **config).error

    assert "llama model takes only text" in error(template_of(tiny_model()))
    assert "chatml shows no images" in error(template_of(vision_model("idefics3"), chat_template="chatml"))
    assert "--single-message" in error(template_of(vision_model("idefics3")), single_message=True)
    with pytest.raises(UserError, match='has "do_splitting", which is not one of: .*do_image_splitting'):
        template_of(vision_model("idefics3"), processor_kwargs={"do_splitting": False})
