"""The tiny run's names, and a driver of one explorer in a browser."""

from playwright.sync_api import expect

RUN_NAME = "<b>$run$"
CLASS_NAMES = ["</script><img src=x>", "b & $c$", "plain"]
DETECTORS = [
    "prediction_deviation",
    "distance_deviation",
    "confidence_drop",
    "joint",
    "max_softmax",
    "robust_surrogate",
]
PROTOCOL_LABELS = {"deployed": "all (as deployed)", "paper": "correct only (paper)"}


def format_rates(*rates):
    return [f"{round(rate, 6):.1f}%".replace("nan%", "–") for rate in rates]


class View:
    def __init__(self, page, index=0):
        self.page, self.root = page, page.locator(".nbsupport-explorer").nth(index)
        self.find = self.root.locator
        self.wait_until_drawn()

    def wait_until_drawn(self):
        expect(self.find("#results")).to_have_attribute("aria-busy", "false")

    def get_control(self, label):
        return self.root.get_by_label(label, exact=True)

    def select_option(self, label, text):
        self.get_control(label).select_option(label=text)
        self.wait_until_drawn()

    def click_button(self, name):
        self.root.get_by_role("button", name=name, exact=True).click()
        self.wait_until_drawn()

    def type_target(self, text):
        self.get_control("Target FP (%)").clear()
        self.get_control("Target FP (%)").press_sequentially(text)
        self.wait_until_drawn()

    def read_texts(self, selector):
        return self.find(selector).all_text_contents()

    def read_rates(self):
        """Return the texts of SAE, FAE and FP."""
        return self.read_texts("#sae, #fae, #fp")
