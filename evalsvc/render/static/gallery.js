// The gallery's filter form. All state is in the URL, so a change loads a new page.

const form = document.getElementById("filters");

form.addEventListener("change", () => form.requestSubmit());

form.addEventListener("formdata", ({ formData }) => {
  if (!formData.get("baseline")) formData.delete("change");
  for (const name of new Set(formData.keys())) {
    if (formData.getAll(name).every((value) => value === "")) formData.delete(name);
  }
});

// The back-forward cache restores the form with the changed value, so reset it to match the URL.
addEventListener("pageshow", ({ persisted }) => persisted && form.reset());
