// Swagger UI, with two plugins.

/** Reset the body when the media type changes. Otherwise empty form fields count as an edit and replace the JSON example. */
const createResetBodyPlugin = () => ({
  statePlugins: {
    oas3: {
      wrapActions: {
        setRequestContentType: (original, { oas3Actions }) => (choice) => {
          oas3Actions.setRequestBodyValue({ value: undefined, pathMethod: choice.pathMethod });
          return original(choice);
        },
      },
    },
  },
});

/** Use a textarea for CSV strings, because the default input has a single line. */
const createCsvTextAreaPlugin = ({ React }) => ({
  components: {
    JsonSchema_string_csv: ({ value, onChange, description, disabled }) =>
      React.createElement("textarea", {
        value: value ?? "",
        placeholder: description,
        disabled,
        style: { minHeight: "6rem" },
        onChange: ({ target }) => onChange(target.value),
      }),
  },
});

const root = document.getElementById("swagger-ui");
SwaggerUIBundle({
  domNode: root,
  url: root.dataset.openapiUrl,
  plugins: [createResetBodyPlugin, createCsvTextAreaPlugin],
  deepLinking: true,
  tryItOutEnabled: true,
  validatorUrl: null,
});
